"""The front door: checks what was asked for, then calls the stages in order."""
