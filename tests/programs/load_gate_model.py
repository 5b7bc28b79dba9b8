"""Open the model of the example in docs/parts.md, and print mdfe's location and the option of its block."""

import mdfe

if __name__ == "__main__":
    print(mdfe.__file__)
    print("attention.ratio", mdfe.load("final", parts="parts.py").recipe.to_dict()["attention.ratio"])
