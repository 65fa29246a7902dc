"""What the commands read and write: images, matches and flow, pair lists, and batches of pairs."""
