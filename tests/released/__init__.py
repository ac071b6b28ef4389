"""What users of a release rely on: the files that they stored, and the public surface.

Each numbered folder holds what that release wrote; 0.1.0 is commit e5f5399. Never write a folder
again to make a test pass. To add one, copy this package into a checkout of the release, put its
recipe files in VERSION/MODEL/*.toml, and run there:

    python -m tests.released.write VERSION

Nothing here imports more of quantkit than its public names, so it runs on any release. The
fingerprints of the SavedModel and the Keras file also rest on the names that TensorFlow's converter
gives to tensors: 0.1.0's were made with TensorFlow 2.22.
"""
