"""The YAML recipes, installed as lmc.recipes."""
