# Turns lines of samples into table rows: what, unit, our samples, the peer, its samples, the target.
# With plot=1 it gives "what, ratio, target" for plot.awk instead.
BEGIN { FS = "\t" }

function short(number) {
  return sprintf(number >= 100 ? "%.0f" : number >= 10 ? "%.1f" : number >= 1 ? "%.2f" : "%.3f", number)
}

# Returns the median, and leaves it with its range in `text`.
function median(samples,    value, count, i, j, swap, middle) {
  count = split(samples, value, " ")
  for (i = 2; i <= count; i++)
    for (j = i; j > 1 && value[j - 1] + 0 > value[j] + 0; j--) {
      swap = value[j]; value[j] = value[j - 1]; value[j - 1] = swap
    }
  middle = (value[int((count + 1) / 2)] + value[int(count / 2) + 1]) / 2
  text = count ? short(middle) " " $2 : "failed"
  if (value[1] != value[count]) text = text " (" short(value[1]) "–" short(value[count]) ")"
  return middle
}

NF {
  ours = median($3); our_text = text
  peers = median($5)
  ratio = peers ? ours / peers : 0
  split($6, target, " ")
  met = ratio && (target[1] == "<=" ? ratio <= target[2] : ratio >= target[2])
  if (plot) print $1 "\t" ratio "\t" target[1] "\t" target[2]
  else printf "| %s | %s | %s | %s | %.2f | %s %s | %s |\n", $1, our_text, $4, text, ratio,
    target[1] == "<=" ? "≤" : "≥", target[2], met ? "met" : "**missed**"
}
