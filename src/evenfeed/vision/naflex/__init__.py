"""The stages of `naflex_loader`: decode, fit, mix, cut into patches, normalise and erase."""
