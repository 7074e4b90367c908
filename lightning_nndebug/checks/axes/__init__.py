"""Operations along the wrong axis."""
