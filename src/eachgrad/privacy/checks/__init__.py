"""The checks that clipping bounds each record's effect, under one policy for every route."""
