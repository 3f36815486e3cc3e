"""The loop IR that every back end prints, the lowering that makes it from a schedule, and its interpreter."""
