"""Chromium through Playwright: its process, what it may reach, and a tab that takes real input."""
