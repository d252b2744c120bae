"""The order of the steps in a build and in an evaluation."""
