"""Version 1 of the API. `make proto` generates these modules from the .proto files beside them."""
