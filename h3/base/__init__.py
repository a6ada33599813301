"""What any program needs: errors, files, devices, progress and digests."""
