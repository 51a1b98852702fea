"""The check protocol, the rules of evidence that apply to every check, and the threshold test."""
