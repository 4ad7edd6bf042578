"""Running a call: the snapshot that it holds, its chain of guards, and the executor."""
