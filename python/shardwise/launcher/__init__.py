"""`shardwise launch`: starts a script once for each rank, with the flags of DeepSpeed's launcher."""
