"""Stores of experience that live on the learner's device."""
