/* Copies strided boxes from one buffer to another. Every byte of every batch passes through here.
 *
 * A box is some axes of runs. On its way a run may be un-shuffled or compared with its checksums,
 * and its elements may be converted, unpacked, and normalised or aligned. All of that happens in
 * the processor's caches, so memory is read once and written once.
 */
#include <stdlib.h>

#include "arithmetic.h"

enum { MOST_AXES = 72, STAGED_BYTES = 16384, STAGED_ELEMENTS = 2048, BOXES_AHEAD = 32 };

/* Consecutive values within an element, which are converted alike. */
typedef struct {
    int64_t source_offset, target_offset, count, from, to, swapped;
} Member;

typedef struct {
    Ints count, source_stride, target_stride, row_stride;
} Axis;

/* Each of `tables` has `width` entries. One that is no stored column stands for the filler. */
typedef struct {
    const int32_t *columns;
    int64_t tables, width;
    const uint8_t *filler;
} Alignment;

typedef struct {
    int64_t axis_count;
    /* Whether the destination is best written past the caches. */
    int64_t streamed;
    /* Without members, elements are single bytes and stay as they are. */
    const Member *members;
    int64_t member_count, source_itemsize, converted_itemsize, target_itemsize;
    /* Under either of these, the members make numbers of one type, which are cast to `served`
     * between the two. Within a run, the `row` of the unpacking goes on by `row_step`, 0 or 1.
     * A sample begins `start` bytes into the destination.
     */
    Unpacking unpacking;
    Normalization normalization;
    int64_t served, row_step, start;
    /* This rearranges the last of the axes, by each box's `table`. */
    Alignment alignment;
    /* Each box lies in a frame: a chunk whose elements of this width are shuffled, or an entry of
     * the cache. An entry has rows of `frame_size` bytes at a `pitch`, and a checksum for each
     * piece of each row. `damaged` gets a byte for each box, and is null for anything but entries.
     */
    int64_t shuffle_width, key;
    uint8_t *damaged;
    Ints frame, frame_size, pitch, checksums, entry;
    Ints origin, target, run, row, table;
    Axis axes[];
} Copies;

typedef struct {
    const Copies *copies;
    const uint8_t *source;
    int64_t source_size;
    Status status;
    Fault *fault;
    /* The frame of the present box, and the piece of it that was checked last. */
    int64_t box, frame, frame_size, pitch, checksums, piece_at;
    uint64_t salt;
    uint32_t piece_sum;
    uint8_t piece[PIECE];
    /* The elements that wait to be converted together, and the runs that they go to. */
    uint8_t *staged, *converted, *spare, *destination;
    int64_t capacity, staged_count, pending_count;
    struct { uint8_t *to; int64_t count, row; } pending[STAGED_ELEMENTS];
    /* Where the stored columns wait to be aligned, if they cannot be taken from the source. */
    uint8_t *unaligned;
    int64_t unaligned_size;
} Copier;

uint32_t piece_keys[PIECE / 4];

__attribute__((constructor)) static void draw_piece_keys(void) {
    for (uint64_t at = 0; at < PIECE / 4; at++)
        piece_keys[at] = (uint32_t)scramble(at + 1);
}

/* Asks for the first lines of a run. The processor's own prefetcher takes over from there. */
INLINE void prefetch(const uint8_t *source, int64_t offset, int64_t size) {
    uintptr_t start = (uintptr_t)source + (uintptr_t)offset;
    uintptr_t last = start + (uintptr_t)least(size, 4 * LINE) - 1;
    for (uintptr_t line = start / LINE * LINE; size > 0 && last - line < 5 * LINE; line += LINE)
        __builtin_prefetch((const void *)line);
}

/* Asks for the piece in which a box of an entry of one row begins, and for its checksum. */
INLINE void prefetch_piece(const Copies *copies, const uint8_t *source, int64_t box) {
    uint64_t frame = int_at(&copies->frame, box);
    uint64_t piece = (int_at(&copies->origin, box) - frame) / PIECE;
    prefetch(source, (int64_t)(frame + piece * PIECE), PIECE);
    prefetch(source, (int64_t)(int_at(&copies->checksums, box) + 4 * piece), 1);
}

/* The bytes that are checked are those that are copied, whatever happens to the file meanwhile. */
static bool load_checked(Copier *self, uint8_t *to, int64_t offset, int64_t size, bool streaming) {
    int64_t frame = self->frame, row_size = self->frame_size, pitch = self->pitch;
    if (offset < frame || frame < 0 || pitch < row_size || row_size < 1 ||
        pitch > self->source_size)
        return false;
    int64_t row = offset - frame < pitch ? 0 : (offset - frame) / pitch;
    int64_t start = frame + row * pitch;
    int64_t at = offset - start, end = at + size, first = row * ((row_size + PIECE - 1) / PIECE);
    if (!within(start, row_size, self->source_size) || end > row_size ||
        !within(self->checksums, 4 * (first + (end + PIECE - 1) / PIECE), self->source_size))
        return false;
    const uint8_t *from = self->source + start;
    const uint8_t *checksums = self->source + self->checksums + 4 * first;
    uint64_t salt = self->salt + (uint64_t)first;
    for (int64_t part; at < end; to += part, at += part) {
        int64_t number = at / PIECE, piece = number * PIECE;
        uint32_t saved, found;
        memcpy(&saved, checksums + 4 * number, 4);
        if ((part = least(end, piece + PIECE) - at) == PIECE) {
            prefetch(from, at + 8 * PIECE, PIECE);
            found = streaming && (uintptr_t)to % LINE == 0
                        ? copy_piece(to, from + at, salt + number, true)
                        : copy_piece(to, from + at, salt + number, false);
        } else {
            if (self->piece_at != start + piece)
                self->piece_sum = take_piece(self->piece, from + piece,
                                             least(PIECE, row_size - piece), salt + number);
            self->piece_at = start + piece, found = self->piece_sum;
            copy_run(to, self->piece + (at - piece), part, streaming);
        }
        if (found != saved)
            return false;
    }
    return true;
}

INLINE void load(Copier *self, uint8_t *to, int64_t offset, int64_t size, bool streaming) {
    const Copies *copies = self->copies;
    if (copies->shuffle_width) {
        unshuffle(to, self->source + self->frame, self->frame_size, copies->shuffle_width,
                  offset - self->frame, size);
    } else if (!copies->damaged) {
        copy_run(to, self->source + offset, size, streaming);
    } else if (!load_checked(self, to, offset, size, streaming)) {
        memset(to, 0, size);
        copies->damaged[self->box] = true;
    }
}

/* The fault names the value's type, or RAW for a time. */
static void refuse(Copier *self, Type type, const uint8_t *value, int64_t width) {
    if (self->status == DONE) {
        self->status = OUT_OF_RANGE, self->fault->at = type;
        memcpy(self->fault->value, value, width);
    }
}

static void cast_checked(Copier *self, Type old, Type new, const uint8_t *from, uint8_t *to,
                         int64_t count) {
    if (old == new) {
        if (to != from)
            memcpy(to, from, count * width_of(old));
    } else if (!cast(old, new, from, to, count)) {
        while (cast(old, new, from, to, 1))
            from += width_of(old);
        refuse(self, old, from, width_of(old));
    }
}

static void convert_values(Copier *self, const Member *member, uint8_t *from, uint8_t *to,
                           int64_t count) {
    if (member->swapped)
        swap_bytes(from, count, width_of(member->from));
    if (member->from == BOOL) /* As in NumPy, any byte but zero is true. */
        for (int64_t at = 0; at < count; at++)
            from[at] = from[at] != 0;
    cast_checked(self, member->from, member->to, from, to, count);
}

/* Converts the staged elements, a member at a time. */
static void convert(Copier *self) {
    const Copies *copies = self->copies;
    int64_t count = self->staged_count;
    int64_t old = copies->source_itemsize, new = copies->converted_itemsize;
    const Member *end = copies->members + copies->member_count;
    for (const Member *member = copies->members; member < end; member++) {
        uint8_t *from = self->staged + member->source_offset;
        uint8_t *to = self->converted + member->target_offset;
        int64_t from_width = width_of(member->from), to_width = width_of(member->to);
        if (member->count * from_width == old && member->count * to_width == new) {
            if (member->from == member->to && copies->member_count == 1)
                self->staged = to, self->converted = to = from;
            convert_values(self, member, from, to, count * member->count);
        } else if (member->from == member->to && member->from != BOOL && !member->swapped) {
            copy_runs(to, new, from, old, count, member->count * to_width, false);
        } else {
            long double values[STAGED_ELEMENTS], results[STAGED_ELEMENTS];
            for (int64_t at = 0; at < member->count; at++, from += from_width, to += to_width) {
                copy_runs((uint8_t *)values, from_width, from, old, count, from_width, false);
                convert_values(self, member, (uint8_t *)values, (uint8_t *)results, count);
                copy_runs(to, new, (uint8_t *)results, to_width, count, to_width, false);
            }
        }
    }
}

/* Makes the spare buffer, which a step has just filled, the one with the converted values. */
static void exchange(Copier *self) {
    uint8_t *filled = self->spare;
    self->spare = self->converted, self->converted = filled;
}

static void recast(Copier *self, Type old, Type new, int64_t count) {
    if (old != new) {
        cast_checked(self, old, new, self->converted, self->spare, count);
        exchange(self);
    }
}

static void unpack(Copier *self) {
    const Unpacking *how = &self->copies->unpacking;
    Type type = self->copies->members->to;
    bool along = self->copies->row_step;
    for (int64_t at = 0, done = 0; at < self->pending_count; done += self->pending[at++].count) {
        int64_t count = self->pending[at].count, row = self->pending[at].row, fit;
        const void *from = self->converted + done * width_of(type);
        void *to = self->spare + done * width_of(how->type);
        if (how->type == F4)
            unpack_floats(how, row, along, from, to, count);
        else if (how->type == F8)
            unpack_doubles(how, row, along, from, to, count);
        else if (how->type == LONG)
            unpack_long_doubles(how, row, along, from, to, count);
        else if ((fit = unpack_times(how, row, along, from, to, count)) < count)
            refuse(self, RAW, (const uint8_t *)from + fit * width_of(LONG), width_of(LONG));
    }
    exchange(self);
    recast(self, how->type, self->copies->served, self->staged_count);
}

/* Takes the staged elements through each step, and writes them to their runs. */
static void flush(Copier *self, bool streaming) {
    const Copies *copies = self->copies;
    const Normalization *how = &copies->normalization;
    convert(self);
    if (copies->unpacking.scale)
        unpack(self);
    int64_t width = how->mean ? width_of(how->result) : 1, parts = copies->target_itemsize / width;
    if (how->mean)
        recast(self, copies->served, how->type, self->staged_count * parts);
    const uint8_t *from = self->converted;
    for (int64_t at = 0; at < self->pending_count; at++) {
        uint8_t *to = self->pending[at].to;
        int64_t count = self->pending[at].count * parts;
        if (how->mean) {
            uint64_t place = (uint64_t)(to - self->destination) - (uint64_t)copies->start;
            normalize(how, to, place / width, from, count, streaming);
            from += count * width_of(how->type);
        } else {
            copy_run(to, from, count, streaming);
            from += count;
        }
    }
    self->staged_count = self->pending_count = 0;
}

static void stage(Copier *self, uint8_t *to, int64_t offset, int64_t count, int64_t row,
                  bool streaming) {
    const Copies *copies = self->copies;
    int64_t old = copies->source_itemsize, new = copies->target_itemsize;
    while (count) {
        int64_t part = least(count, self->capacity - self->staged_count);
        __auto_type last = self->pending + self->pending_count - (self->pending_count > 0);
        load(self, self->staged + self->staged_count * old, offset, part * old, false);
        /* The run's next part arrives from memory while this one is converted and written. */
        for (int64_t at = part * old; at < least(count, 2 * part) * old; at += LINE)
            __builtin_prefetch((const void *)((uintptr_t)self->source + offset + at), 0, 2);
        if (self->pending_count && last->to + last->count * new == to && last->row == row &&
            !copies->row_step) {
            last->count += part;
        } else {
            last = self->pending + self->pending_count++;
            last->to = to, last->count = part, last->row = row;
        }
        to += part * new, offset += part * old, count -= part, row += part * copies->row_step;
        if ((self->staged_count += part) == self->capacity)
            flush(self, streaming);
    }
}

/* Picks elements of one size by a table. The lines at `next` are fetched meanwhile, in order. */
INLINE void pick_columns(uint8_t *to, const uint8_t *from, int64_t count, const int32_t *columns,
                         int64_t width, const uint8_t *filler, int64_t size, const uint8_t *next,
                         bool streaming) {
    int64_t at = 0, wide = LINE / size;
    for (uint8_t line[LINE]; at < width; at += wide) {
        wide = least(width - at, (LINE - (int64_t)((uintptr_t)(to + at * size) % LINE)) / size);
        __builtin_prefetch((const void *)((uintptr_t)next + at * size), 0, 2);
        if (wide == LINE / size) {
            _Pragma("GCC unroll 16") for (int64_t lane = 0; lane < LINE / size; lane++) {
                uint64_t column = (uint32_t)columns[at + lane];
                memcpy(line + lane * size, column < (uint64_t)count ? from + column * size : filler,
                       size);
            }
            streaming ? stream_lines(to + at * size, line, LINE)
                      : (void)memcpy(to + at * size, line, LINE);
            continue;
        }
        for (int64_t lane = at; lane < at + (wide += !wide); lane++) {
            uint64_t column = (uint32_t)columns[lane];
            memcpy(to + lane * size, column < (uint64_t)count ? from + column * size : filler,
                   size);
        }
    }
}

/* As `copy_axis`, where each of the runs is a stored column. */
static void align_axis(Copier *self, uint8_t *to, int64_t to_stride, int64_t offset, int64_t stride,
                       int64_t count, int64_t run, int64_t next, int64_t row, int64_t row_stride) {
    const Copies *copies = self->copies;
    const Alignment *how = &copies->alignment;
    const int32_t *columns = how->columns + int_at(&copies->table, self->box) * how->width;
    int64_t size = copies->target_itemsize, elements = run / copies->source_itemsize;
    int64_t written = elements * size;
    const uint8_t *from = self->source + offset;
    if (copies->members || copies->shuffle_width || copies->damaged) {
        if (self->unaligned_size < count * written) {
            free(self->unaligned);
            self->unaligned = malloc(count * written);
            self->unaligned_size = self->unaligned ? count * written : 0;
        }
        if (!(from = self->unaligned)) {
            self->status = NO_MEMORY;
            return;
        }
        bool joined = stride == run && row_stride == copies->row_step * elements;
        for (int64_t at = 0, each = joined ? count : 1; at < count; at += each)
            if (copies->members)
                stage(self, self->unaligned + at * written, offset + at * stride, each * elements,
                      row + at * row_stride, false);
            else
                load(self, self->unaligned + at * written, offset + at * stride, each * run, false);
        if (self->staged_count)
            flush(self, false);
        stride = written;
    }
    const uint8_t *ahead = (const uint8_t *)((uintptr_t)self->source + (uintptr_t)next);
    bool dense = stride == size && to_stride == size && elements == 1;
#define PICK(size)                                                                                 \
    pick_columns(to, from, count, columns, how->width, how->filler, size, ahead, copies->streamed)
    if (dense && size == 4)
        PICK(4);
    else if (dense && size == 2)
        PICK(2);
    else if (dense && size == 8)
        PICK(8);
    else
        for (int64_t at = 0; at < how->width; at++, to += to_stride)
            if ((uint32_t)columns[at] < count)
                copy_runs(to, 0, from + (uint32_t)columns[at] * stride, 0, 1, written, false);
            else
                copy_runs(to, size, how->filler, 0, elements, size, false);
}

/* The innermost axis of a box: so many runs. Those at `next` will follow. */
INLINE void copy_axis(Copier *self, uint8_t *to, int64_t to_stride, int64_t offset, int64_t stride,
                      int64_t count, int64_t run, int64_t next, int64_t row, int64_t row_stride) {
    const Copies *copies = self->copies;
    bool streaming = copies->streamed;
    if (copies->alignment.columns) {
        align_axis(self, to, to_stride, offset, stride, count, run, next, row, row_stride);
    } else if (copies->members) {
        for (int64_t at = 0, elements = run / copies->source_itemsize; at < count; at++)
            stage(self, to + at * to_stride, offset + at * stride, elements, row + at * row_stride,
                  streaming);
    } else if (copies->shuffle_width || copies->damaged) {
        for (int64_t at = 0; at < count; at++)
            load(self, to + at * to_stride, offset + at * stride, run, streaming);
    } else if (stride >= LINE && next != offset) {
        for (int64_t at = 0; at < count; at++) {
            prefetch(self->source, (int64_t)((uint64_t)next + (uint64_t)(at * stride)), run);
            copy_run(to + at * to_stride, self->source + offset + at * stride, run, streaming);
        }
    } else {
        copy_runs(to, to_stride, self->source + offset, stride, count, run, streaming);
    }
}

static Status copy_box(Copier *self, int64_t next_box, uint8_t *destination,
                       int64_t destination_size) {
    const Copies *copies = self->copies;
    int64_t box = self->box, axes = 0, counts[MOST_AXES], reads[MOST_AXES], writes[MOST_AXES];
    int64_t origin = int_at(&copies->origin, box), target = int_at(&copies->target, box);
    int64_t run = int_at(&copies->run, box), written = run;
    int64_t row = int_at(&copies->row, box), row_strides[MOST_AXES];
    if (run < copies->source_itemsize)
        return DONE;
    if (__builtin_mul_overflow(run / copies->source_itemsize, copies->target_itemsize, &written))
        return OUT_OF_BOUNDS;
    int64_t read_low = origin, read_high = origin, write_low = target, write_high = target;
    int64_t total = written, row_low = row, row_high = row, unaligned = 0;
    bool sane = widen(&row_low, &row_high, run / copies->source_itemsize, copies->row_step);
    for (const Axis *axis = copies->axes; axis < copies->axes + copies->axis_count; axis++) {
        if ((counts[axes] = int_at(&axis->count, box)) <= 0)
            return DONE;
        reads[axes] = int_at(&axis->source_stride, box);
        writes[axes] = int_at(&axis->target_stride, box);
        row_strides[axes] = int_at(&axis->row_stride, box);
        bool aligned = copies->alignment.columns && axis == copies->axes + copies->axis_count - 1;
        int64_t placed = aligned ? copies->alignment.width : counts[axes];
        if (aligned)
            sane = sane && counts[axes] <= least(INT32_MAX, self->source_size) &&
                   !__builtin_mul_overflow(counts[axes], written, &unaligned) &&
                   within(int_at(&copies->table, box), 1, copies->alignment.tables);
        sane = sane && widen(&read_low, &read_high, counts[axes], reads[axes]) &&
               widen(&write_low, &write_high, placed, writes[axes]) &&
               widen(&row_low, &row_high, counts[axes], row_strides[axes]) &&
               !__builtin_mul_overflow(total, placed, &total);
        axes += counts[axes] > 1 || aligned;
    }
    /* All of a box's scales are those of one array. */
    const Unpacking *unpacking = &copies->unpacking;
    if (unpacking->scale)
        sane = sane && row_low >= 0 && row_high / unpacking->length < unpacking->arrays &&
               row_high / unpacking->length == row_low / unpacking->length;
    /* A box that writes more than the destination holds could take years, even within bounds. */
    if (!sane || total > destination_size || write_low < 0 ||
        !within(write_high, written, destination_size))
        return OUT_OF_BOUNDS;
    if (read_low < 0 || !within(read_high, run, self->source_size))
        return copies->damaged ? (copies->damaged[box] = true, DONE) : OUT_OF_BOUNDS;
    if (copies->shuffle_width || copies->damaged) {
        self->frame = int_at(&copies->frame, box);
        self->frame_size = int_at(&copies->frame_size, box);
        self->pitch = int_at(&copies->pitch, box);
        self->checksums = int_at(&copies->checksums, box);
        self->salt = salt_of(copies->key, int_at(&copies->entry, box), self->frame_size);
        self->piece_at = -1;
        if (copies->shuffle_width &&
            !(within(self->frame, self->frame_size, self->source_size) && read_low >= self->frame &&
              within(read_high - self->frame, run, self->frame_size)))
            return OUT_OF_BOUNDS;
    }
    if (!axes) {
        copy_axis(self, destination + target, 0, origin, 0, 1, run, origin, row, 0);
        return DONE;
    }
    /* The outer axes count like the wheels of an odometer. */
    int64_t inner = axes - 1, wheels[MOST_AXES];
    memset(wheels, 0, axes * sizeof *wheels);
    for (int64_t axis = 0; axis >= 0;) {
        int64_t from = origin, to = target, first_row = row;
        for (axis = inner - 1; axis >= 0 && ++wheels[axis] == counts[axis]; axis--) {
            origin -= (counts[axis] - 1) * reads[axis], target -= (counts[axis] - 1) * writes[axis];
            row -= (counts[axis] - 1) * row_strides[axis], wheels[axis] = 0;
        }
        if (axis >= 0)
            origin += reads[axis], target += writes[axis], row += row_strides[axis];
        copy_axis(self, destination + to, writes[inner], from, reads[inner], counts[inner], run,
                  axis < 0 ? next_box : origin, first_row, row_strides[inner]);
    }
    return DONE;
}

/* The commonest copy: each box is one run, which stays as it is. With short runs the time goes into
 * waiting for memory, so this loop is kept short enough for many of those waits to overlap.
 */
static Status copy_plain(const Copies *copies, int64_t start, int64_t stop, const uint8_t *source,
                         int64_t source_size, uint8_t *destination, int64_t destination_size) {
    const Ints origins = copies->origin, targets = copies->target, runs = copies->run;
    const bool streamed = copies->streamed;
    for (int64_t box = start; box < stop; box++) {
        int64_t origin = int_at(&origins, box), target = int_at(&targets, box);
        int64_t run = int_at(&runs, box);
        if (box + BOXES_AHEAD < stop)
            prefetch(source, int_at(&origins, box + BOXES_AHEAD), run);
        if (run <= 0)
            continue;
        if (!within(origin, run, source_size) || !within(target, run, destination_size))
            return OUT_OF_BOUNDS;
        copy_runs(destination + target, 0, source + origin, 0, 1, run, streamed);
    }
    return DONE;
}

static bool members_fit(const Copies *copies) {
    bool fit = copies->source_itemsize > 0 && copies->target_itemsize > 0 &&
               copies->source_itemsize < INT32_MAX && copies->target_itemsize < INT32_MAX;
    const Member *end = copies->members + copies->member_count;
    for (const Member *member = copies->members; fit && member < end; member++)
        fit = within(member->from, 0, RAW) && within(member->to, 0, RAW) &&
              within(0, member->count, INT32_MAX) && (member->from == RAW) == (member->to == RAW) &&
              within(member->source_offset, member->count * width_of(member->from),
                     copies->source_itemsize) &&
              within(member->target_offset, member->count * width_of(member->to),
                     copies->converted_itemsize);
    return fit;
}

/* Copies the boxes from `start` to before `stop`. Bytes that no member covers become zero. */
EXPORT Status copy_boxes(const Copies *copies, int64_t start, int64_t stop, const uint8_t *source,
                         int64_t source_size, uint8_t *destination, int64_t destination_size,
                         Fault *fault) {
    Copier self;
    self.copies = copies, self.source = source, self.source_size = source_size, self.fault = fault;
    self.status = DONE, self.staged = self.converted = self.spare = self.unaligned = NULL;
    self.staged_count = self.pending_count = self.unaligned_size = 0;
    self.destination = destination;
    if (copies->axis_count > MOST_AXES || copies->shuffle_width < 0 ||
        (copies->members && !members_fit(copies)))
        return OUT_OF_BOUNDS;
    if (copies->members) {
        int64_t widest = -least(-copies->source_itemsize, -copies->target_itemsize);
        self.capacity = least(STAGED_ELEMENTS, (STAGED_BYTES + widest - 1) / widest);
        /* The buffers take each other's places. No step makes a number over eight times as wide. */
        bool computes = copies->unpacking.scale || copies->normalization.mean;
        int64_t size = self.capacity * (computes ? 8 : 1) *
                       -least(-copies->source_itemsize, -copies->converted_itemsize);
        self.staged = malloc(size), self.spare = malloc(computes ? size : 1);
        self.converted = computes ? malloc(size) : calloc(size, 1);
        self.status = self.staged && self.converted && self.spare ? DONE : NO_MEMORY;
    }
    bool plain =
        !(copies->axis_count || copies->members || copies->shuffle_width || copies->damaged);
    if (plain)
        self.status =
            copy_plain(copies, start, stop, source, source_size, destination, destination_size);
    for (self.box = start; !plain && self.box < stop && self.status == DONE; self.box++) {
        int64_t ahead = least(self.box + BOXES_AHEAD / 2, stop - 1);
        if (copies->damaged)
            prefetch_piece(copies, source, ahead);
        else
            prefetch(source, int_at(&copies->origin, ahead), int_at(&copies->run, ahead));
        int64_t next = int_at(&copies->origin, least(self.box + 1, stop - 1));
        /* A short run that will be converted arrives whole while those before it are. */
        int64_t soon = least(self.box + 4, stop - 1), run = int_at(&copies->run, soon);
        uintptr_t later = (uintptr_t)source + (uintptr_t)int_at(&copies->origin, soon);
        for (int64_t at = 4 * LINE; copies->members && run <= 4096 && at < run; at += LINE)
            __builtin_prefetch((const void *)(later + at), 0, 2);
        if (copy_box(&self, next, destination, destination_size) != DONE)
            self.status = OUT_OF_BOUNDS;
    }
    if (self.staged_count && self.status == DONE)
        flush(&self, copies->streamed);
    end_streaming();
    free(self.staged), free(self.converted), free(self.spare), free(self.unaligned);
    return self.status;
}

typedef struct {
    int64_t count, key;
    Ints start, row_size, rows, entry;
} DenseEntries;

/* Writes the checksums of entries whose rows lie without gaps, one entry's after another's. */
EXPORT Status sum_pieces(const DenseEntries *entries, const uint8_t *source, int64_t source_size,
                         uint32_t *checksums, int64_t room) {
    uint8_t piece[PIECE];
    for (int64_t at = 0; at < entries->count; at++) {
        int64_t start = int_at(&entries->start, at), size = int_at(&entries->row_size, at);
        uint64_t salt = salt_of(entries->key, int_at(&entries->entry, at), size);
        for (int64_t rows = size ? int_at(&entries->rows, at) : 0; rows > 0;
             rows--, start += size) {
            if (!within(start, size, source_size) || (room -= (size + PIECE - 1) / PIECE) < 0)
                return OUT_OF_BOUNDS;
            for (int64_t offset = 0; offset < size; offset += PIECE)
                *checksums++ =
                    take_piece(piece, source + start + offset, least(PIECE, size - offset), salt++);
        }
    }
    return DONE;
}
