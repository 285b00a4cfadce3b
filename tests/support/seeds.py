import os

SEED = int(os.environ.get("LOTTERY_TEST_SEED", "0"))
"""Seeds the global generators and string hashes. The tests should pass with any value."""
