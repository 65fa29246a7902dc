"""The formats of files: images, videos and flow, and outputs that appear whole or not at all."""
