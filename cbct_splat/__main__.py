from cbct_splat.cli import main

main(prog_name="cbct-splat")
