"""Step 5: integers for the weights, and the biases that go with them."""
