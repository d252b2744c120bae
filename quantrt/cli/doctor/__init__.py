"""`quantrt doctor`: check this machine's hardware and software, and suggest fixes."""
