# Draws how far each measure is on the good side of its target, on a logarithmic axis, as SVG.
BEGIN { FS = "\t"; ORIGIN = 440; OCTAVE = 70; ROW = 22; TOP = 46 }

$2 > 0 { name[++rows] = $1; margin[rows] = $3 == "<=" ? $4 / $2 : $2 / $4 }

function text(x, y, anchor, words) {
  printf "<text x=\"%d\" y=\"%d\" text-anchor=\"%s\">%s</text>\n", x, y, anchor, words
}

END {
  bottom = TOP + rows * ROW
  printf "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"800\" height=\"%d\" font-family=\"sans-serif\" font-size=\"12\">\n", bottom + 10
  print "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>"
  text(ORIGIN, 16, "middle", "Margin over the target (right of 1× meets it)")
  for (octave = -2; octave <= 4; octave++) {
    x = ORIGIN + octave * OCTAVE
    printf "<path d=\"M%d %dV%d\" stroke=\"%s\"/>\n", x, TOP - 4, bottom, octave ? "#ddd" : "black"
    text(x, TOP - 10, "middle", 2 ^ octave "×")
  }
  for (row = 1; row <= rows; row++) {
    y = TOP + (row - 1) * ROW
    octaves = log(margin[row]) / log(2)
    width = OCTAVE * (octaves > 4 ? 4 : octaves < -2 ? -2 : octaves)
    printf "<path d=\"M%d %dh%.1f\" stroke-width=\"14\" stroke=\"%s\"/>\n", ORIGIN, y + 9, width, octaves < 0 ? "#d55e00" : "#0072b2"
    text(250, y + 13, "end", name[row])
    text(ORIGIN + 6 + (width > 0 ? width : 0), y + 13, "start", sprintf("%.2f×", margin[row]))
  }
  print "</svg>"
}
