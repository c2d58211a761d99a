"""Memory: reading it, planning it before a run, and watching it during one."""
