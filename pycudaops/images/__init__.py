"""Images and flow fields in memory, as both the matcher and the flow take them."""
