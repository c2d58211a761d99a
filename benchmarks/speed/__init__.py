"""How fast training and the commands are on this machine."""
