"""`shardwise bench --collectives`: times and checks every way in which ranks exchange data."""
