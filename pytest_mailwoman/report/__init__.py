"""Render a finished run, with the page layout, number formats and plot axes that every feature shares."""
