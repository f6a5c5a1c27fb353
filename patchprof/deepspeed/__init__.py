"""DeepSpeed's face: its API, its report and its units. It only reads a `Profile`."""
