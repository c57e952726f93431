"""The operator's pages: a Django admin site that uses the console's templates."""
