"""Feature extractors shared by the model families. `factory.build_backbone` builds them all."""
