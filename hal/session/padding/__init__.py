"""`Context.trim_padding`: skipping the positions that a mask input marks as padding."""
