"""One job within the memory there is: its plan, its streaming and its checkpoints."""
