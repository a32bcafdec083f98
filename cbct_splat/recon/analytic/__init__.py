"""The direct methods: FDK, and the LI and NMAR baselines."""
