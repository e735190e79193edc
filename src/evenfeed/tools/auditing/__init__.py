"""Answers "is my loader losing data?" for anyone's loader, by running it on real ranks."""
