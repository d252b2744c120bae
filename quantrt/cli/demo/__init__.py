"""`quantrt demo`: build and serve the sample models, and send each an image."""
