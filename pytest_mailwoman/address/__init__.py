"""The address domain: tags, spans, labels, countries, and the normalization that matches spellings."""
