"""What the planner and the methods work on: a request, and a copy of the model to edit."""
