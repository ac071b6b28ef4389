"""From a Keras file to a SavedModel: `file` vets it, and `network` traces it."""
