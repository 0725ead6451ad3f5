"""File names of the stamps in the review's tests."""

MARKUP_NAME = "=1+<img src=x onerror=alert(1)>é.png"
BLOB_NAME = "blob_of_the_deep_field_{}_f814w_drizzled_science_cutout.png"
