"""Find the layers at fault. `analysis` goes from `recordings` to `effects` to `blame`."""
