"""RMDB, reconstructed from EAGLE's paper: four tasks for an arm, among distractors."""
