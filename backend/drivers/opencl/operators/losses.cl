// The negative log likelihood. Follows lanes.cl. Without `weight`, each class has the weight 1.

kernel void nll_terms(BUFFER(terms), BUFFER(weights), BUFFER(scores), BUFFER(target),
                      BUFFER(weight), ulong samples, ulong classes, long ignored) {
  FOR_EACH(sample, samples) {
    const long label = AT(long, target)[sample];
    float factor = 0;
    float term = 0;
    if (label != ignored) {
      factor = IS_NULL(weight) ? 1 : AT(float, weight)[label];
      term = -factor * AT(float, scores)[(sample * classes) + label];
    }
    AT(float, terms)[sample] = term;
    AT(float, weights)[sample] = factor;
  }
}

kernel void nll_gradient(BUFFER(to), BUFFER(gradient), ulong gradient_stride, BUFFER(divisor),
                         BUFFER(target), BUFFER(weight), ulong samples, Lanes classes,
                         long ignored) {
  FOR_EACH(item, samples << classes.shift) {
    const Share share = share_of(classes, item);
    const long label = AT(long, target)[share.row];
    float slope = 0;
    if (label != ignored) {
      slope = -AT(float, gradient)[share.row * gradient_stride];
      slope /= IS_NULL(divisor) ? 1 : *AT(float, divisor);
      slope *= IS_NULL(weight) ? 1 : AT(float, weight)[label];
    }
    FOR_EACH_IN(i, share) {
      AT(float, to)[(share.row * classes.length) + i] = i == label ? slope : 0;
    }
  }
}
