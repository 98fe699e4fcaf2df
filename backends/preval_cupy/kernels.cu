// Fused kernels over X and the scores. Each avoids several temporaries and kernel launches.
// The floating types `Input` and `Output`, and the integer type `Column`, are defined by a
// prepended header. Strides count elements and may be negative.

typedef long long Index;
typedef unsigned long long Bits;

__device__ Index get_thread_index() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }

// Assigns `lane_count` threads to each row or column (a vector) of X, so that reads are coalesced.
struct ThreadAssignment {
    Index vector, lane;
    __device__ ThreadAssignment(Index vector_count, Index lane_count, Index stride) {
        Index thread = get_thread_index();
        vector = stride == 1 ? thread / lane_count : thread % vector_count;
        lane = stride == 1 ? thread % lane_count : thread / vector_count;
    }
};

// Writes each lane's sums of w*d to w*d^4, for d = x - shift, to (4, lane_count, p).
extern "C" __global__ void column_sums(
    const Input* X, Index n, Index p, Index row_stride, Index column_stride, Index lane_count,
    const double* shift, const double* weights, double* sums
) {
    if (get_thread_index() >= p * lane_count) return;
    ThreadAssignment assignment(p, lane_count, row_stride);
    double moments[4] = {0, 0, 0, 0};
    for (Index i = assignment.lane; i < n; i += lane_count) {
        Index j = assignment.vector;
        double deviation = X[i * row_stride + j * column_stride] - shift[j];
        double power = weights[i];
        for (int order = 0; order < 4; order++) {
            power *= deviation;
            moments[order] += power;
        }
    }
    for (int order = 0; order < 4; order++) {
        sums[(order * lane_count + assignment.lane) * p + assignment.vector] = moments[order];
    }
}

// Writes each lane's hash and sum to (lane_count, n). The hash is ArrayBackend.hash_entries.
extern "C" __global__ void row_sums(
    const Input* X, Index n, Index p, Index row_stride, Index column_stride, Index lane_count,
    const Bits* keys, Bits* hashes, double* sums
) {
    if (get_thread_index() >= n * lane_count) return;
    ThreadAssignment assignment(n, lane_count, column_stride);
    Bits hash = 0;
    double sum = 0;
    for (Index j = assignment.lane; j < p; j += lane_count) {
        double value = X[assignment.vector * row_stride + j * column_stride];
        Bits bits = value == 0 ? 0 : (Bits)__double_as_longlong(value);
        Bits mixed = (bits ^ (bits >> 32)) * keys[j];
        hash += mixed ^ (mixed >> 32);
        sum += value;
    }
    hashes[assignment.lane * n + assignment.vector] = hash;
    sums[assignment.lane * n + assignment.vector] = sum;
}

// Writes Z contiguously, by columns if X's are contiguous and otherwise by rows.
extern "C" __global__ void standardize(
    const Input* X, Index n, Index p, Index row_stride, Index column_stride,
    const double* center, const double* scale, const double* row_scale, Output* Z
) {
    if (get_thread_index() >= n * p) return;
    ThreadAssignment assignment(p, n, row_stride);
    Index i = assignment.lane, j = assignment.vector;
    Z[get_thread_index()] =
        (X[i * row_stride + j * column_stride] - center[j]) * scale[j] * row_scale[i];
}

// Writes the standardized X[row_indices] in C order, with a column of ones for the intercept.
extern "C" __global__ void gather_design_rows(
    const Input* X, Index n, Index p, Index row_stride, Index column_stride,
    Index row_count,
    const Index* row_indices, const double* center, const double* scale, Output* Z
) {
    if (get_thread_index() >= row_count * (p + 1)) return;
    Index i = row_indices[get_thread_index() / (p + 1)], j = get_thread_index() % (p + 1);
    Z[get_thread_index()] =
        j == p ? 1 : (X[i * row_stride + j * column_stride] - center[j]) * scale[j];
}

// Writes a CSR matrix times B, both in C order.
extern "C" __global__ void multiply_compressed(
    const Index* starts, const Column* indices, const Output* values, Index row_count, Index width,
    const Output* B, Output* product
) {
    if (get_thread_index() >= row_count * width) return;
    Index i = get_thread_index() / width, j = get_thread_index() % width;
    Output sum = 0;
    for (Index entry = starts[i]; entry < starts[i + 1]; entry++) {
        sum += values[entry] * B[(Index)indices[entry] * width + j];
    }
    product[get_thread_index()] = sum;
}

// Writes each lane's sum of squares along a row to (lane_count, n).
extern "C" __global__ void row_squares(
    const Input* X, Index n, Index p, Index row_stride, Index column_stride,
    Index lane_count, double* sums
) {
    if (get_thread_index() >= n * lane_count) return;
    ThreadAssignment assignment(n, lane_count, column_stride);
    double sum = 0;
    for (Index j = assignment.lane; j < p; j += lane_count) {
        double value = X[assignment.vector * row_stride + j * column_stride];
        sum += value * value;
    }
    sums[assignment.lane * n + assignment.vector] = sum;
}

// Writes the upper triangle of X + shift * I in C order, with zeros below it.
extern "C" __global__ void shifted_triangle(
    const Input* X, Index n, Index p, Index row_stride, Index column_stride,
    double shift, Input* triangle
) {
    if (get_thread_index() >= n * p) return;
    Index i = get_thread_index() / p, j = get_thread_index() % p;
    triangle[get_thread_index()] =
        j < i ? 0 : X[i * row_stride + j * column_stride] + (j == i ? shift : 0);
}

// The kernels below take (k, n) scores or logits, with a column for each row of the data.

extern "C" __global__ void loo_scores(
    Input* S, Index k, Index n, Index row_stride, Index column_stride,
    const double* gain, const double* label_gain, const double* prior, const int* labels
) {
    if (get_thread_index() >= k * n) return;
    Index j = get_thread_index() / n, i = get_thread_index() % n;
    Index offset = j * row_stride + i * column_stride;
    S[offset] = S[offset] * gain[i] + ((labels[i] == j) - prior[j]) * label_gain[i];
}

// One row's softmax of scale * S + intercepts.
// `parameters` holds k intercepts, the k entries of Targets.floor, and 1 - floor.sum().
struct Softmax {
    const Input *scores, *parameters;
    Index k, row_stride, label;
    Input scale, max_logit, total, loss;

    __device__ Input get_logit(Index j) {
        return scale * scores[j * row_stride] + parameters[j];
    }
    __device__ Input get_target(Index j) {
        return parameters[k + j] + (j == label ? parameters[2 * k] : 0);
    }
    __device__ Input get_proba(Index j) { return exp(get_logit(j) - max_logit) / total; }

    __device__ Softmax(
        const Input* S, Index k, Index row_stride, Input scale, const Input* parameters, int label
    ) : scores(S), parameters(parameters), k(k), row_stride(row_stride), label(label), scale(scale),
        total(0), loss(0) {
        max_logit = get_logit(0);
        for (Index j = 1; j < k; j++) {
            max_logit = get_logit(j) > max_logit ? get_logit(j) : max_logit;
        }
        for (Index j = 0; j < k; j++) {
            total += exp(get_logit(j) - max_logit);
            loss -= get_target(j) * (get_logit(j) - max_logit);
        }
        loss += log(total);
    }
};

// Replaces the logits with the gradient of the weighted loss, and writes each row's loss.
extern "C" __global__ void softmax_residuals(
    Input* S, Index k, Index n, Index row_stride, Index column_stride,
    const Input* parameters, const int* labels, const Input* weights, double* losses
) {
    Index i = get_thread_index();
    if (i >= n) return;
    Softmax row(S + i * column_stride, k, row_stride, 1, parameters, labels[i]);
    for (Index j = 0; j < k; j++) {
        S[j * row_stride + i * column_stride] = (row.get_proba(j) - row.get_target(j)) * weights[i];
    }
    losses[i] = row.loss * weights[i];
}

// Writes sqrt(w) * p in C order, and then each row's loss and its mean score under p to (2, n).
extern "C" __global__ void softmax_rows(
    const Input* S, Index k, Index n, Index row_stride, Index column_stride, double scale,
    const Input* parameters, const int* labels, const Input* weights,
    Input* scaled_proba, Input* row_statistics
) {
    Index i = get_thread_index();
    if (i >= n) return;
    Softmax row(S + i * column_stride, k, row_stride, scale, parameters, labels[i]);
    Input mean = 0;
    for (Index j = 0; j < k; j++) {
        Input proba = row.get_proba(j);
        mean += proba * row.scores[j * row_stride];
        scaled_proba[j * n + i] = proba * sqrt(weights[i]);
    }
    row_statistics[i] = row.loss;
    row_statistics[n + i] = mean;
}

// Reduces softmax_rows' outputs to (lane_count, 5, k): ArrayBackend.assemble's sums, then the loss.
extern "C" __global__ void softmax_sums(
    const Input* S, Index k, Index n, Index row_stride, Index column_stride, Index lane_count,
    const Input* parameters, const int* labels, const Input* weights, const Input* scaled_proba,
    const Input* row_statistics, double* sums
) {
    if (get_thread_index() >= k * lane_count) return;
    Index j = get_thread_index() / lane_count, lane = get_thread_index() % lane_count;
    double totals[5] = {0, 0, 0, 0, 0};
    for (Index i = lane; i < n; i += lane_count) {
        Input score = S[j * row_stride + i * column_stride];
        Input weighted = scaled_proba[j * n + i] * sqrt(weights[i]);
        Input target = parameters[k + j] + (j == labels[i] ? parameters[2 * k] : 0);
        Input residual = weighted - weights[i] * target;
        Input deviation = score - row_statistics[n + i];
        totals[0] += residual;
        totals[1] += residual * score;
        totals[2] += weighted * deviation;
        totals[3] += weighted * deviation * deviation;
        totals[4] += j == 0 ? weights[i] * row_statistics[i] : 0;
    }
    for (int term = 0; term < 5; term++) sums[(lane * 5 + term) * k + j] = totals[term];
}
