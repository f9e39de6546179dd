"""What every layer needs: argument checks, keys, batches and collectives."""
