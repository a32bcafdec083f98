from pathlib import Path
from cbct_splat.io.scan_file import read_scan_file
def read_scan(path): return read_scan_file(Path(path))
