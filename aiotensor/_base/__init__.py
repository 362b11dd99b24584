"""What every layer needs: errors, argument checks, fork and exit, and the compiled core."""
