"""The only code that knows Lightning's loop, sharding, loss scaling and private names."""
