"""Programs to read and run. The benchmark times two of them."""
