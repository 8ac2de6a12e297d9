"""Dense and sparse feature matrices: their products, duplicate rows and storage."""
