"""The web app in which a user labels candidates, and which re-ranks them from the answers."""
