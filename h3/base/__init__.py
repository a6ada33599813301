"""The basics that every other layer uses: errors, files, devices, progress and digests."""
