"""Exporters of candidates: FITS cut-outs, a VOTable and DS9 regions."""
