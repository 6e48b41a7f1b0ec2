"""One job for each piece of software that is not installed: recipes, or easyconfigs."""
