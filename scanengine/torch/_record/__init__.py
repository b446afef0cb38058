"""Running the user's code once, and writing down what it does."""
